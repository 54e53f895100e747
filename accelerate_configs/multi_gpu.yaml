# Two GPUs of one machine. Add --num_processes N to the launch command for another number.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 1
num_processes: 2
mixed_precision: bf16
