"""Programs that run in processes of their own. Each imports only what the contender it runs needs."""
