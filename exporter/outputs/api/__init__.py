"""`/api/v1/snapshot`, from which the page, `devices` and `top` are drawn."""
