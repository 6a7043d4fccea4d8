"""The public verbs: from files and arguments to a query, and from its outcome to an answer."""
