"""The xarray form of maps, and lazy operations on it."""
