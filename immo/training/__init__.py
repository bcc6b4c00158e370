"""Dialogues, SFT, rewards, advantages, PPO and checkpoints."""
