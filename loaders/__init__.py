"""Training-time reading. Nothing here imports Beam, and frameworks load lazily."""
