# The organizer and the leader behind an OpenAI-compatible server.
members:
  remote:
    model: HuggingFaceTB/SmolLM2-360M-Instruct
    endpoint:
      url: http://127.0.0.1:8000/v1
      # key_env: MY_API_KEY
cast:
  organizer: remote
  leader: remote
