//! Tests of the whole ledger, on real files.

use std::{collections::BTreeMap, fs, sync::Arc};

use fastrand::Rng;
use tranche_api::units::{Bytes, Capacity};

use super::*;
use crate::host::{files, paths::ClaimUid};

const DEVICES: [&str; 3] = ["gpu-0", "gpu-1", "gpu-2"];
const CAPACITY: Capacity = Capacity {
    memory: Bytes::gib(16),
    sm_percent: 100,
    shares: 4,
};

fn random_device(rng: &mut Rng) -> PreparedDevice {
    use Access::{Admin, Exclusive, Mps};
    let access = [Mps, Mps, Mps, Exclusive, Admin][rng.usize(..5)];
    let share = Capacity {
        memory: Bytes::gib(rng.u64(1..9)),
        sm_percent: rng.u64(..60),
        shares: 1,
    };
    PreparedDevice {
        device: DEVICES[rng.usize(..DEVICES.len())].into(),
        access,
        booked: if access == Exclusive { CAPACITY } else { share },
        ..PreparedClaim::example("c").devices.remove(0)
    }
}

fn random_claim(rng: &mut Rng) -> PreparedClaim {
    let mut claim = PreparedClaim::example(&format!("c{}", rng.u8(..16)));
    claim.devices = (0..rng.u8(1..3)).map(|_| random_device(rng)).collect();
    claim
}

/// This is the ledger's rule again, written in the slow and obvious way.
fn is_within_capacity(claims: &BTreeMap<ClaimUid, PreparedClaim>) -> bool {
    DEVICES.iter().all(|device| {
        let booked: Capacity = claims
            .values()
            .flat_map(|claim| &claim.devices)
            .filter(|prepared| prepared.device == *device && prepared.access != Access::Admin)
            .map(|prepared| prepared.booked)
            .sum();
        booked.fits_in(CAPACITY)
    })
}

#[test]
fn two_drivers_that_restart_at_random_admit_exactly_what_fits_and_lose_nothing() {
    let mut admitted = 0;
    let mut refused = 0;
    for seed in 0..12 {
        let mut rng = Rng::with_seed(seed);
        let dir = tempfile::tempdir().unwrap();
        let open = || Ledger::new(dir.path(), dir.path());
        let mut drivers = [open(), open()];
        let mut expected = BTreeMap::new();
        for step in 0..150 {
            let driver = rng.usize(..2);
            let claim = random_claim(&mut rng);
            match rng.u8(..10) {
                0 => drivers[driver] = open(),
                1 => {
                    // The node reboots in the middle of a write.
                    let _ = fs::write(dir.path().join(format!("ledger/{}.tmp", claim.uid)), "half");
                    files::remove(&dir.path().join("ledger.lock")).unwrap();
                    drivers = [open(), open()];
                }
                2..5 => {
                    drivers[driver].lock().unwrap().remove(&claim.uid).unwrap();
                    expected.remove(&claim.uid);
                }
                _ => {
                    let mut with_claim = expected.clone();
                    with_claim.insert(claim.uid.clone(), claim.clone());
                    let mut ledger = drivers[driver].lock().unwrap();
                    let fits = ledger.claims().check(&claim, |_| CAPACITY).is_ok();
                    assert_eq!(
                        fits,
                        is_within_capacity(&with_claim),
                        "seed {seed}, step {step}"
                    );
                    if fits {
                        ledger.put(Arc::new(claim)).unwrap();
                        expected = with_claim;
                        admitted += 1;
                    } else {
                        refused += 1;
                    }
                }
            }
            let reader = &drivers[rng.usize(..2)];
            let stored: Vec<_> = reader.lock().unwrap().claims().entries().cloned().collect();
            assert!(
                stored.iter().map(Arc::as_ref).eq(expected.values()),
                "seed {seed}, step {step}"
            );
            assert_eq!(reader.snapshot().claims(), Some(stored));
        }
    }
    assert!(
        admitted > 200 && refused > 200,
        "{admitted} admitted, {refused} refused"
    );
}

#[test]
fn a_snapshot_needs_no_lock_and_tells_an_unread_ledger_from_an_empty_one() {
    let dir = tempfile::tempdir().unwrap();
    let ledger = Ledger::new(dir.path(), dir.path());
    let snapshot = ledger.snapshot();
    assert_eq!(snapshot.claims(), None);

    let mut locked = ledger.lock().unwrap();
    assert_eq!(snapshot.claims(), Some(Vec::new()));
    let claim = Arc::new(PreparedClaim::example("a"));
    locked.put(claim.clone()).unwrap();
    assert_eq!(snapshot.claims(), Some(vec![claim]));
}

#[test]
fn a_damaged_file_is_reported_spares_the_others_and_is_kept() {
    const NEWER_FILE: &[u8] = b"tranche-ledger 9 0\n{}";
    let dir = tempfile::tempdir().unwrap();
    let open = || Ledger::new(dir.path(), dir.path());
    let good = Arc::new(PreparedClaim::example("good"));
    let bad = Arc::new(PreparedClaim::example("bad"));
    open().lock().unwrap().put(good.clone()).unwrap();
    fs::write(open().dir().join("bad"), NEWER_FILE).unwrap();

    let ledger = open();
    let mut locked = ledger.lock().unwrap();
    assert!(locked.claims().entries().eq([&good]));
    assert_eq!(
        locked.damaged()[&bad.uid],
        "it has format 9, and this release reads 1"
    );

    locked.put(bad).unwrap();
    assert!(locked.damaged().is_empty());
    let names = files::names(ledger.dir()).unwrap();
    let kept = names
        .iter()
        .find(|name| name.starts_with("bad.damaged-"))
        .unwrap();
    assert_eq!(fs::read(ledger.dir().join(kept)).unwrap(), NEWER_FILE);
}
