# Two machines that share the run folder. Launch on each, with its --machine_rank and machine 0's --main_process_ip.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU  # also for CPUs
num_machines: 2
num_processes: 2  # over all machines
machine_rank: 0
main_process_ip: 127.0.0.1
main_process_port: 29500
rdzv_backend: static
same_network: true
mixed_precision: "no"
