//! The code that is generated from the kubelet's gRPC definitions in `driver/proto`.

pub mod dra {
    tonic::include_proto!("k8s.io.kubelet.pkg.apis.dra.v1");
}

pub(super) mod registration {
    tonic::include_proto!("pluginregistration");
}

pub(super) mod health {
    tonic::include_proto!("v1alpha1");
}
