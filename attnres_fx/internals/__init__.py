"""Every use of a private torch name lives in this package, so a torch upgrade is checked here."""
