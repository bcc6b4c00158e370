# A warm-up on few dialogues. Then the Reasoner learns from answers alone, and the Observer stays frozen.
# On one core SFT takes 20 minutes. PPO takes 40 as `make tabmwp` runs it, on the table's text.
extends: society.yaml

prep: {limit: 200}

sft:
  learning_rate: 1.0e-3
  epochs: 2
  batch_size: 2
  held_out: 0

ppo:
  members: [reasoner]
  epochs: 1
  epoch_size: 640
  scale_rewards: mean
  leave_one_out: false
  loss_type: dapo
  group_size: 6
  revisit_share: 0.25
  learning_rate: 2.0e-4
  kl_coef: 0
