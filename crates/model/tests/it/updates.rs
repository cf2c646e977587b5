//! New weights that are copied into memory, or sent by a trainer.

use std::fs;

use baton_model::{Baseline, DraftModel, Overrides, SentTensor, Tensors};
use safetensors::Dtype;

use crate::folder::{Folder, rename};

const TABLE: &str = "model.embed_tokens.weight";

fn copy(folder: &Folder) -> Tensors {
    Tensors::copy(&folder.path(""), |_| Ok(())).unwrap()
}

/// Changes the first value of each tensor that has `part` in its name.
fn trained(folder: Folder, part: &str) -> Folder {
    folder.tensors(|all| {
        all.iter_mut().filter(|it| it.0.contains(part)).for_each(|it| it.1.2[0] ^= 1)
    })
}

/// What a trainer would send of the tensors that have `part` in their names.
fn sent(folder: Folder, part: &str) -> Tensors {
    let mut sent = Tensors::default();
    folder.tensors(|all| {
        for (name, (dtype, shape, bytes)) in all.iter().filter(|it| it.0.contains(part)) {
            assert_eq!(*dtype, Dtype::BF16);
            let shape = Vec::from_iter(shape.iter().map(|&size| size as u64));
            let mut tensor = SentTensor::new(name, "bfloat16", &shape).unwrap();
            tensor.bytes_mut().copy_from_slice(bytes);
            sent.insert(tensor);
        }
    });
    sent
}

/// The fingerprint of what `served` becomes. Only with `may_read` can its tensors be had.
fn updated(served: &Folder, sent: Tensors, may_read: bool) -> Result<[u8; 32], String> {
    let (baseline, folder) = (Baseline::of(&served.open(), Overrides::default()), served.path(""));
    let base = || if may_read { Ok(copy(served)) } else { Err("they are gone".to_owned()) };
    let whole = baseline.complete(&folder, sent, base)?;
    Ok(baseline.open(&folder, || Ok(whole)).map_err(|error| error.to_string())?.fingerprint())
}

#[test]
fn a_copy_and_its_drafter_need_their_files_no_more() {
    let folder = Folder::of("mimo");
    let (baseline, want) =
        (Baseline::of(&folder.open(), Overrides::default()), folder.open().fingerprint());
    let model = baseline.open(&folder.path(""), || Ok(copy(&folder))).unwrap();
    fs::write(folder.path("model.safetensors"), "").unwrap();
    assert_eq!(model.fingerprint(), want);
    DraftModel::mtp(&model).unwrap().decoder.files.check_unchanged().unwrap();
}

#[test]
fn a_copy_is_not_begun_without_room() {
    let refusal = Tensors::copy(&Folder::of("llama").path(""), |_| Err("no room".into()));
    assert!(refusal.unwrap_err().to_string().ends_with("no room"));
}

#[test]
fn sent_tensors_give_the_fingerprint_of_a_folder_that_has_them() {
    let served = Folder::of("llama");
    for part in ["", "mlp"] {
        let new = trained(Folder::of("llama"), part);
        let want = new.open().fingerprint();
        assert_ne!(want, served.open().fingerprint());
        assert_eq!(updated(&served, sent(new, part), !part.is_empty()), Ok(want));
    }
    assert_eq!(
        updated(&served, sent(Folder::of("llama"), "mlp"), false),
        Err("they are gone".into())
    );
}

#[test]
fn a_tied_head_follows_the_embedding_that_is_sent() {
    let tied = || Folder::of("llama").config(&[], serde_json::json!({"tie_word_embeddings": true}));
    let served =
        tied().tensors(|all| drop(all.insert("lm_head.weight".into(), all[TABLE].clone())));
    let new = trained(tied().tensors(|all| drop(all.remove("lm_head.weight"))), TABLE);
    let want = new.open().fingerprint();
    assert_eq!(updated(&served, sent(new, TABLE), true), Ok(want));
}

#[test]
fn the_largest_finite_values_pass_and_an_infinity_does_not() {
    for (bits, passes) in [(0x7f7fu16, true), (0xff7f, true), (0x7f80, false), (0xff80, false)] {
        let set = |bytes: &mut Vec<u8>| bytes[10..12].copy_from_slice(&bits.to_le_bytes());
        let new = Folder::of("llama").tensors(|all| set(&mut all.get_mut(TABLE).unwrap().2));
        assert_eq!(updated(&Folder::of("llama"), sent(new, ""), false).is_ok(), passes, "{bits:x}");
    }
}

#[test]
fn tensors_that_the_model_would_ignore_or_cannot_use_are_refused() {
    let wrapped = Folder::of("llama").tensors(|all| rename(all, "model.", "module.model."));
    let diverged = Folder::of("llama").tensors(|all| all.get_mut(TABLE).unwrap().2.fill(0xff));
    for (folder, why) in [(wrapped, "has no tensor \"module."), (diverged, "is not finite")] {
        let refusal = updated(&Folder::of("llama"), sent(folder, ""), true).unwrap_err();
        assert!(refusal.contains(why), "{refusal}");
    }
    for (dtype, shape, why) in [("half", [1; 2], "unknown type"), ("int8", [1 << 40; 2], "not fit")]
    {
        let refusal = SentTensor::new("x", dtype, &shape).err().unwrap().to_string();
        assert!(refusal.contains(why), "{refusal}");
    }
}
