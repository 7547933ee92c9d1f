"""Videos and images. The store knows whose each is and which engine holds it, and holds those that generators made."""
