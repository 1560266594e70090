"""`report`: what a job held, used and wasted, from the holders' counters in Prometheus."""
