"""Ray nodes that shoal starts itself, for `shoal up --ray new` and `shoal join`."""

# The Ray label with a node's name, which it keeps when it comes back.
NAME_LABEL = "shoal/name"
# The variable that names the directory from which a node's workers import shoal.
IMPORT_PATH = "SHOAL_IMPORT_PATH"
