# accelerate launch --config_file train/accelerate/one_node.yaml train/ppo.py --config paper --out runs/paper
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 1
num_processes: 8
mixed_precision: "no"  # Each member has its own `dtype`.
