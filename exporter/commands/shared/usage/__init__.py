"""What a job or a fleet held and used, and its forms. `report` and `run` each fill one."""
