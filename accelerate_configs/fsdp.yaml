# A model sharded over two GPUs, or over two CPU processes where there is no GPU.
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
fsdp_config:
  fsdp_version: 2
  fsdp_reshard_after_forward: true
num_machines: 1
num_processes: 2
mixed_precision: "no"
