# Two connected CPU processes. Add --num_processes N to the launch command for another number.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU  # this picks the launcher that starts several processes; MULTI_CPU would start one
use_cpu: true
num_machines: 1
num_processes: 2
mixed_precision: "no"
