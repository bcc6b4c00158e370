"""Who can speak: local models, endpoints, a person, a script."""
