name: tiger
