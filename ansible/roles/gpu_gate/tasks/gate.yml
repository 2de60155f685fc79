---
- name: Configure, and ask for the plan
  when: gpu_gate_state in ['audit', 'enforce'] and gpu_gate_binary.stat.exists
  block:
    - name: Make the config's directory
      ansible.builtin.file:
        path: /etc/gpu-gate
        state: directory
        mode: "0755"
      when: gpu_gate_config != ''

    - name: Write the config
      ansible.builtin.template:
        src: config.toml.j2
        dest: /etc/gpu-gate/config.toml
        mode: "0644"
        backup: true
        validate: gpu-gate check --host --config %s
      when: gpu_gate_config != ''

    # On a cluster it stops, and names the lines that slurm.conf lacks.
    - name: Ask setup what it would do
      ansible.builtin.command:
        cmd: gpu-gate setup --json --dry-run {{ '--audit' if gpu_gate_state == 'audit' else '' }}
      check_mode: false
      register: gpu_gate_plan
      until: gpu_gate_plan.stdout + gpu_gate_plan.stderr != ''
      changed_when: ansible_check_mode and ((gpu_gate_plan.stdout or '{}') | from_json).get('changed', true)
      failed_when:
        - gpu_gate_plan.rc != 0
        # The admin must add a hook that is to be called from a script of the site's.
        - "not gpu_gate_edits_slurm
          or 'log=/usr/libexec/gpu-gate/' not in gpu_gate_plan.stderr
          or '(call /usr/libexec/gpu-gate/' in gpu_gate_plan.stderr"

- name: Gather the lines that any node lacks
  ansible.builtin.set_fact:
    gpu_gate_lines: >-
      {{ ansible_play_batch | map('extract', hostvars, 'gpu_gate_plan') | map(attribute='stderr', default='')
         | join | regex_findall('[A-Za-z]+log=/usr/libexec/gpu-gate/[a-z-]+') | unique | sort }}

- name: See that every node has the package
  ansible.builtin.include_tasks: whole_cluster.yml
  vars:
    gpu_gate_needed_states: [installed, open, audit, enforce]
  when: gpu_gate_lines != []

- name: Have Slurm run the hooks
  when: gpu_gate_lines != [] and gpu_gate_host.edits_slurm
  block:
    # At the top they hide none of the site's lines. The file may be shared, so hosts take turns.
    - name: Add the hooks to slurm.conf
      ansible.builtin.lineinfile:
        path: "{{ gpu_gate_slurm_conf }}"
        line: "{{ item }}"
        insertbefore: BOF
      loop: "{{ gpu_gate_lines }}"
      throttle: 1

    - name: Have Slurm reread slurm.conf
      ansible.builtin.command: scontrol reconfigure
      changed_when: true
      when: gpu_gate_speaks_to_slurm

- name: Set up, and verify
  when: gpu_gate_state in ['audit', 'enforce'] and not ansible_check_mode
  block:
    # A configless node gets the new lines a moment after the controller has read them.
    - name: Set up the gate
      ansible.builtin.command:
        cmd: gpu-gate setup --yes {{ '--audit' if gpu_gate_state == 'audit' else '' }}
      register: gpu_gate_setup
      changed_when: true
      until: gpu_gate_setup.rc == 0 or 'comes from the controller' not in gpu_gate_setup.stderr
      retries: 12
      delay: 5
      when: gpu_gate_plan.rc != 0 or (gpu_gate_plan.stdout | from_json).changed

    - name: Show what setup has said
      ansible.builtin.debug:
        var: gpu_gate_setup.stdout_lines
      when: gpu_gate_setup is not skipped

    - name: Verify the gate
      ansible.builtin.command: gpu-gate check
      changed_when: false
      register: gpu_gate_check
      until: gpu_gate_check.stdout + gpu_gate_check.stderr != ''

    - name: Stop if the host's own config keeps it in audit mode
      ansible.builtin.assert:
        that: gpu_gate_state == 'audit' or 'in audit mode' not in gpu_gate_check.stdout
        fail_msg: Nothing is refused yet. Take mode = "audit" out of /etc/gpu-gate/config.toml, or set gpu_gate_config.
        quiet: true
