"""The `diffusers` engine, which makes images and videos."""
