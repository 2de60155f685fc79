---
# meta/argument_specs.yml describes these.
gpu_gate_state: installed
gpu_gate_package: ""
gpu_gate_config: ""
gpu_gate_slurm_conf: ""
gpu_gate_slurm_node: ""
