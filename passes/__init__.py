"""FX passes: find chains, plan, rewrite, schedule, partition."""
