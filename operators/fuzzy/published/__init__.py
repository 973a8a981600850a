"""The published methods: NET2, and HLM with CSHL or ARC cutting."""
