"""The columns of the penguin data."""

MEASUREMENTS = ("bill_length_mm", "bill_depth_mm", "flipper_length_mm", "body_mass_g")
LABEL = "species"
SPECIES = ("Adelie", "Chinstrap", "Gentoo")
