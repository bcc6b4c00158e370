# A whole inner monologue as one vision member, beside the Observer on its own.
# With --run, the pair is that run's trained Reasoner and Observer.
members:
  pair:
    society: monologue
    settings: {turns: 1}
cast:
  vision: [pair, observer]
