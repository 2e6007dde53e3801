//! This file decides when a webhook certificate is created, served and dropped.
//!
//! A successor is created after two thirds of a certificate's life, and is served after five
//! sixths. So the API server trusts it long before it sees it. All times are Unix seconds.

use serde::{Deserialize, Serialize};

/// A self-signed certificate, as it is stored in the Secret.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Certificate {
    pub made: i64,
    pub expires: i64,
    pub pem: String,
    pub key: String,
}

impl Certificate {
    fn after_sixths_of_life(&self, sixths: i64) -> i64 {
        self.made + (self.expires - self.made) * sixths / 6
    }

    fn renewal_time(&self) -> i64 {
        self.after_sixths_of_life(4)
    }

    fn handover_time(&self) -> i64 {
        self.after_sixths_of_life(5)
    }
}

/// `certificates` is ordered from the oldest to the newest, here and below.
pub fn needs_successor(certificates: &[Certificate], now: i64) -> bool {
    certificates
        .last()
        .is_none_or(|newest| now >= newest.renewal_time())
}

pub fn to_serve(certificates: &[Certificate], now: i64) -> Option<&Certificate> {
    let current = certificates
        .iter()
        .find(|certificate| now < certificate.handover_time());
    current.or(certificates.last())
}

/// The next time at which a certificate has to be created, served or dropped.
pub fn next_change(certificates: &[Certificate], now: i64) -> Option<i64> {
    let times = certificates.iter().flat_map(|certificate| {
        [
            certificate.renewal_time(),
            certificate.handover_time(),
            certificate.expires,
        ]
    });
    times.filter(|time| *time > now).min()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn over_many_lifetimes_the_served_certificate_is_valid_and_has_been_trusted_for_a_while() {
        let mut certificates: Vec<Certificate> = Vec::new();
        let mut now = 0;
        while now < 3000 {
            certificates.retain(|certificate| certificate.expires > now);
            if needs_successor(&certificates, now) {
                certificates.push(Certificate {
                    made: now,
                    expires: now + 600,
                    pem: String::new(),
                    key: String::new(),
                });
            }
            let served = to_serve(&certificates, now).unwrap();
            assert!(served.made == 0 || now - served.made >= 100, "at {now}");
            assert!(certificates.len() <= 2, "at {now}");

            // It is served until the next change.
            now = next_change(&certificates, now).unwrap();
            assert!(served.expires - now >= 100, "at {now}");
        }
    }
}
