"""The engines that ship with Fleet, and the catalog that names them."""
