"""Whether NCCL and GPUDirect RDMA are at work: host checks, the verdict from logs, and measured links."""
