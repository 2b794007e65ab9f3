"""`haulwork run`: `plan` lists the steps, and `execution` takes them."""
