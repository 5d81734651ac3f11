"""Dynamic batching under load, beside Triton, LitServe and Mosec.

`throughput` and `hits` are the benchmarks. `models` and the three adapters (`triton_model`,
`litserve_app` and `mosec_app`) run inside the servers, so they must not import servecore.
"""
