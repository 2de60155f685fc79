---
# Give it every host that reads slurm.conf, and use neither `serial` nor --limit while the hooks are
# being added or removed. docs/guide/fleet.md has an inventory to start from.
- name: Manage gpu-gate
  hosts: gpu_gate
  become: true
  gather_facts: false
  roles:
    - gpu_gate
