"""From a call to a backend: the registry, ranking, routing, plans and tuning."""
