"""Our step inside other libraries' modules. Each file imports its library, so none is imported here."""
