//! How kernels come and go.

use std::{fs, thread};

use pinfold_core::ErrorKind;
use pinfold_kernel::Kernel;

use crate::fixture::{Bed, elf, names};

#[test]
fn the_id_follows_the_content_and_old_kernels_stay_until_removed() {
    let bed = Bed::new();
    assert_eq!(Kernel::current(&bed.home), Ok(None));
    Kernel::remove_others(&bed.home, &[]).unwrap();
    let first = bed.prepare().unwrap();
    assert_eq!(Bed::new().prepare().unwrap().id, first.id);
    let again = Kernel::prepare(&bed.home, &bed.source(), &|step| panic!("{step}"));
    assert_eq!(again.as_ref(), Ok(&first));

    let [second, third] = ["alias=two", "alias=three"].map(|info| {
        bed.write("kernel/fuse.ko", elf(info));
        bed.prepare().unwrap()
    });
    assert_eq!(Kernel::by_id(&bed.home, &second.id).unwrap().as_ref(), Some(&second));
    Kernel::remove_others(&bed.home, std::slice::from_ref(&first.id)).unwrap();
    assert_eq!(Kernel::by_id(&bed.home, &first.id), Ok(Some(first)));
    assert_eq!(Kernel::current(&bed.home), Ok(Some(third)));
    for id in [&second.id, "", "current", "../kernels/current"] {
        assert_eq!(Kernel::by_id(&bed.home, id), Ok(None), "{id}");
    }
}

#[test]
fn a_failure_changes_nothing_and_the_draft_of_a_killed_process_is_swept() {
    let bed = Bed::new();
    let kernel = bed.prepare().unwrap();
    fs::create_dir_all(bed.home.join("kernels/.draft-killed/kernel/modules")).unwrap();
    bed.write("kernel/cut.ko.xz", b"\xfd7zXZ\0");
    assert!(bed.prepare().unwrap_err().to_string().contains("cut.ko.xz"));
    assert_eq!(names(&bed.home.join("kernels")).len(), 2);
    assert_eq!(Kernel::current(&bed.home), Ok(Some(kernel)));
}

#[test]
fn several_at_once_agree() {
    let bed = Bed::new();
    let kernels = thread::scope(|scope| {
        [(); 4].map(|()| scope.spawn(|| bed.prepare().unwrap())).map(|one| one.join().unwrap())
    });
    assert!(kernels.iter().all(|kernel| *kernel == kernels[0]));
    assert_eq!(names(&bed.home.join("kernels")).len(), 2);
}

#[test]
fn a_newer_format_is_refused_and_a_damaged_record_is_mended() {
    let bed = Bed::new();
    let kernel = bed.prepare().unwrap();
    fs::write(kernel.dir.join("kernel.json"), r#"{"format":2}"#).unwrap();
    assert_eq!(Kernel::current(&bed.home).unwrap_err().kind(), ErrorKind::Unsupported);
    fs::write(kernel.dir.join("kernel.json"), "{").unwrap();
    assert_eq!(Kernel::current(&bed.home).unwrap_err().hint(), Some("run `pinfold setup vm`"));
    assert_eq!(bed.prepare(), Ok(kernel));
}
