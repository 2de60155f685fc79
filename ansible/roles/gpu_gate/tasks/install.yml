---
- name: Install from the host's repositories
  ansible.builtin.package:
    name: gpu-gate
  when: gpu_gate_package == ''

- name: Install from a file
  when: gpu_gate_package != ''
  block:
    - name: Copy the package
      ansible.builtin.copy:
        src: "{{ gpu_gate_package }}"
        dest: "{{ gpu_gate_package_copy }}"
        mode: "0644"
      register: gpu_gate_copy

    - name: Install the .deb
      ansible.builtin.apt:
        deb: "{{ gpu_gate_package_copy }}"
      when: gpu_gate_uses_apt and not (ansible_check_mode and gpu_gate_copy is changed)

    - name: Install the RPM
      ansible.builtin.dnf:
        name: "{{ gpu_gate_package_copy }}"
        disable_gpg_check: true
      when: not gpu_gate_uses_apt and not (ansible_check_mode and gpu_gate_copy is changed)
