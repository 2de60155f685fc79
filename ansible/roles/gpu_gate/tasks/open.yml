---
- name: Ask what an undo would do
  ansible.builtin.command: gpu-gate setup --undo --json --dry-run
  check_mode: false
  register: gpu_gate_undo_plan
  until: gpu_gate_undo_plan.stdout + gpu_gate_undo_plan.stderr != ''
  changed_when: ansible_check_mode and ((gpu_gate_undo_plan.stdout or '{}') | from_json).get('changed', false)

# A handler would run too late, after the package is gone.
- name: Undo the setup # noqa: no-handler
  ansible.builtin.command: gpu-gate setup --undo --yes
  register: gpu_gate_undo
  changed_when: true
  when: (gpu_gate_undo_plan.stdout | from_json).changed

- name: Show what the undo has said
  ansible.builtin.debug:
    msg: "{{ gpu_gate_undo.stdout_lines + gpu_gate_undo.stderr_lines }}"
  when: gpu_gate_undo is not skipped
