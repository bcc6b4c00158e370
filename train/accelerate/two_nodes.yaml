# Run on each node, adding --machine_rank and --main_process_ip. The run folder must be on a shared disk.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 2
num_processes: 16
main_process_port: 29500
rdzv_backend: static
mixed_precision: "no"  # Each member has its own `dtype`.
