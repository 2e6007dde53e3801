//! This crate holds every decision that Tranche makes about a cluster. It does no I/O: the
//! controller and the kubectl plugin feed it API objects and carry out what it returns.
//!
//! Each module imports only those above it:
//!
//! | Module | What it owns |
//! | --- | --- |
//! | [`model`] | Claims, devices, nodes and pods, reduced to the fields that matter here |
//! | [`selector`] | Evaluation of CEL device selectors |
//! | [`state`] | The whole cluster, updated one API object at a time |
//! | [`allocator`] | What kube-scheduler would allocate on a node |
//! | [`budget`] | Limits on what the claims of a namespace hold |
//! | [`translate`] | Conversion of GPU resource limits into claims |
//! | [`quota`] | ResourceQuotas on the resources that translation replaces |
//! | [`advertise`] | The device plugin's labels and resources on nodes |
//! | [`admission`] | Errors and warnings for claims, classes and pods |
//! | [`placement`] | The node to nominate for a pod, and when to release the pod |
//! | [`preemption`] | Which pods make room for one of higher priority |
//! | [`consolidation`] | Which pods move, so that scattered room comes together |
//! | [`autoscaling`] | The stand-in pods that make an autoscaler add nodes |
//! | [`explain`] | Why a pod's claims cannot be allocated |
//! | [`queue`] | One verdict for each waiting pod, by priority and then by age |
//! | [`repair`] | What to do about a pod that its node refused |
//! | [`lost_gpus`] | What to do about the tenants of a GPU that is lost |
//! | [`autosize`] | The sizes that workloads learn, and the pods that are replaced for them |
//! | [`simulation`] | Where pods would land, for `kubectl tranche plan` |

pub mod admission;
pub mod advertise;
pub mod allocator;
pub mod autoscaling;
pub mod autosize;
pub mod budget;
pub mod consolidation;
pub mod explain;
pub mod lost_gpus;
pub mod model;
pub mod placement;
pub mod preemption;
pub mod queue;
pub mod quota;
pub mod repair;
pub mod selector;
pub mod simulation;
pub mod state;
pub mod translate;
