# Members that a run trained, beside an untuned one. Change runs/mine to your run's folder.
members:
  trained-reasoner: {run: runs/mine, member: reasoner}
  trained-observer: {run: runs/mine, member: observer}
cast:
  organizer: trained-reasoner
  vision: [trained-observer, observer]
