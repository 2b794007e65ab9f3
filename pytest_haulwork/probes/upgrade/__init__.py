"""The item `upgrade`: a change, tried on the warehouse that its base left."""
