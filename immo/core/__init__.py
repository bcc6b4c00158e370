"""The vocabulary: problems, messages, turns, episodes and images."""
