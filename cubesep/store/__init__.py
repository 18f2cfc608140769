"""Datasets in Zarr, in a folder or on S3, with the records that make them exist. See docs/store.md."""
