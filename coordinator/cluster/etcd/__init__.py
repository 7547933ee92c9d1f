"""etcd, through the JSON gateway that every v3 server has."""
