name: pocman
sparse: false # no smell, and only seven foods
