"""`fastgrpo train --gpus N`: divides a machine's cards, and starts and stops the replicas and ranks on them."""
