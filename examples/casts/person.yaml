# You are the organizer of a mindstorm, the instructor of a role-play, or a debate's contrarian.
members:
  me: {person: true}
cast:
  organizer: me
  instructor: me
  speaker/contrarian: me
