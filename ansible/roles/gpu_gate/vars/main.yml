---
gpu_gate_hosts: "{{ ansible_play_batch | map('extract', hostvars, 'gpu_gate_host') | list }}"
gpu_gate_edits_slurm: "{{ gpu_gate_hosts | selectattr('edits_slurm') | list != [] }}"
gpu_gate_removes_hooks: "{{ gpu_gate_edits_slurm and gpu_gate_hosts | selectattr('loses_package') | list != [] }}"
# The one host that talks to Slurm's controller.
gpu_gate_speaks_to_slurm: >-
  {{ (gpu_gate_hosts | selectattr('edits_slurm') | map(attribute='name') | list)[:1] == [inventory_hostname] }}
gpu_gate_uses_apt: "{{ ansible_facts.pkg_mgr == 'apt' }}"
gpu_gate_package_copy: /var/cache/gpu-gate.{{ 'deb' if gpu_gate_uses_apt else 'rpm' }}
