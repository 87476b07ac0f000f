"""Providers for hosted services. A `Service` describes one, and `HostedProvider` does the rest."""
