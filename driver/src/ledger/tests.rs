use tranche_api::units::{Bytes, Capacity};

use super::*;

const TOTAL: Capacity = Capacity {
    memory: Bytes::gib(16),
    sm_percent: 100,
    shares: 4,
};

fn entry(rng: &mut fastrand::Rng) -> Entry {
    let grant = |rng: &mut fastrand::Rng| {
        let access = [
            Access::Mps,
            Access::Mps,
            Access::Mps,
            Access::Exclusive,
            Access::Admin,
        ][rng.usize(..5)];
        let share = Capacity {
            memory: Bytes::gib(rng.u64(1..9)),
            sm_percent: rng.u64(..60),
            shares: 1,
        };
        let booked = if access == Access::Exclusive {
            TOTAL
        } else {
            share
        };
        let device = format!("gpu-{}", rng.u8(..3));
        Grant {
            request: "gpu".into(),
            uuid: device.clone(),
            device,
            share_id: None,
            access,
            booked,
            priority: Default::default(),
            opted_out_of_mps: false,
            opted_out_of_shim: false,
        }
    };
    let uid = ClaimUid::parse(&format!("c{}", rng.u8(..16))).unwrap();
    Entry {
        uid,
        namespace: "n".into(),
        name: "c".into(),
        prepared_at: 0,
        grants: (0..rng.u8(1..3)).map(|_| grant(rng)).collect(),
    }
}

/// The rule again, written the slow and obvious way.
fn within_capacity(entries: &BTreeMap<ClaimUid, Entry>) -> bool {
    ["gpu-0", "gpu-1", "gpu-2"].iter().all(|device| {
        let grants = entries.values().flat_map(|entry| &entry.grants);
        grants
            .filter(|g| g.device == *device && g.access != Access::Admin)
            .map(|g| g.booked)
            .sum::<Capacity>()
            .fits_in(TOTAL)
    })
}

#[test]
fn two_drivers_that_restart_at_random_admit_exactly_what_fits_and_lose_nothing() {
    let (mut admitted, mut refused) = (0, 0);
    for seed in 0..12 {
        let (mut rng, dir) = (fastrand::Rng::with_seed(seed), tempfile::tempdir().unwrap());
        let open = || Ledger::new(dir.path(), dir.path());
        let (mut drivers, mut model) = ([open(), open()], BTreeMap::new());
        for step in 0..150 {
            let (which, entry) = (rng.usize(..2), entry(&mut rng));
            match rng.u8(..10) {
                0 => drivers[which] = open(),
                1 => {
                    // A reboot, in the middle of a write.
                    let _ = fs::write(
                        dir.path().join("ledger").join(format!("{}.tmp", entry.uid)),
                        "half",
                    );
                    files::remove(&dir.path().join("ledger.lock")).unwrap();
                    drivers = [open(), open()];
                }
                2..5 => {
                    drivers[which].lock().unwrap().remove(&entry.uid).unwrap();
                    model.remove(&entry.uid);
                }
                _ => {
                    let mut with = model.clone();
                    with.insert(entry.uid.clone(), entry.clone());
                    let mut ledger = drivers[which].lock().unwrap();
                    assert_eq!(
                        ledger.book().check(&entry, |_| TOTAL).is_ok(),
                        within_capacity(&with),
                        "seed {seed}, step {step}"
                    );
                    if within_capacity(&with) {
                        ledger.put(Arc::new(entry)).unwrap();
                        (model, admitted) = (with, admitted + 1);
                    } else {
                        refused += 1;
                    }
                }
            }
            let seen = drivers[rng.usize(..2)].entries();
            assert!(
                seen.iter().map(|entry| &**entry).eq(model.values()),
                "seed {seed}, step {step}"
            );
        }
    }
    assert!(
        admitted > 200 && refused > 200,
        "{admitted} admitted, {refused} refused"
    );
}

#[test]
fn a_damaged_file_is_reported_spares_the_others_and_is_kept() {
    let dir = tempfile::tempdir().unwrap();
    let mut rng = fastrand::Rng::with_seed(1);
    let [good, bad] = ["good", "bad"].map(|uid| {
        Arc::new(Entry {
            uid: ClaimUid::parse(uid).unwrap(),
            ..entry(&mut rng)
        })
    });
    Ledger::new(dir.path(), dir.path())
        .lock()
        .unwrap()
        .put(good.clone())
        .unwrap();
    fs::write(dir.path().join("ledger/bad"), "tranche-ledger 9 0\n{}").unwrap();

    let ledger = Ledger::new(dir.path(), dir.path());
    assert_eq!(ledger.entries(), [good]);
    assert_eq!(
        ledger.lock().unwrap().damaged()[&bad.uid],
        "it has format 9, and this release reads 1"
    );
    ledger.lock().unwrap().put(bad).unwrap();
    assert!(ledger.lock().unwrap().damaged().is_empty());
    let kept = files::names(&dir.path().join("ledger"))
        .unwrap()
        .into_iter()
        .find(|name| name.starts_with("bad.damaged-"));
    assert_eq!(
        fs::read(dir.path().join("ledger").join(kept.unwrap())).unwrap(),
        b"tranche-ledger 9 0\n{}"
    );
}
