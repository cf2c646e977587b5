//! How a redb file holds entries. The tables' names and types are part of the stored format.

use std::fs::{DirBuilder, File, Permissions};
use std::ops::Range;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt};
use std::path::{self, Path};

use redb::backends::FileBackend;
use redb::{Database, ReadableDatabase, ReadableTable, Table, TableDefinition, WriteTransaction};

use super::{ABSENT, Entry, Lease, Op, Revision, below};

pub type Result<T> = std::result::Result<T, redb::Error>;
type Value = (Revision, &'static [u8]);

const ENTRIES: TableDefinition<&str, Value> = TableDefinition::new("entries");
/// The lease of each key that is under one.
const LEASES: TableDefinition<&str, i64> = TableDefinition::new("leases");
/// Its one row has the last revision that was given out.
const REVISION: TableDefinition<(), Revision> = TableDefinition::new("revision");

/// The system caches the file too, and the store the histories that are in use.
const CACHE_BYTES: usize = 16 << 20;

/// Opens or makes the file, for its owner alone. A file that is no database is left as it is.
pub fn open(path: &Path) -> Result<Database> {
    let path = path::absolute(path)?;
    let folder = path.parent().unwrap_or(&path);
    DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
    let mut options = File::options();
    let file = options.read(true).write(true).create(true).mode(0o600).open(&path)?;
    let database = Database::builder()
        .set_cache_size(CACHE_BYTES)
        .set_check_integrity_on_open(true)
        .create_with_backend(FileBackend::new(file.try_clone()?))?;
    if file.metadata()?.permissions().mode() & 0o077 != 0 {
        file.set_permissions(Permissions::from_mode(0o600))?;
    }
    // A new file survives a loss of power only once its folder has been written.
    File::open(folder)?.sync_all()?;
    Ok(database)
}

pub fn get(database: &Database, keys: Vec<String>) -> Result<Vec<Option<Entry>>> {
    let entries = database.begin_read()?.open_table(ENTRIES)?;
    let get = |key: &String| Ok(entries.get(&**key)?.map(|found| entry(key, found.value())));
    keys.iter().map(get).collect()
}

pub fn range(database: &Database, keys: Range<String>, limit: usize) -> Result<Vec<Entry>> {
    let entries = database.begin_read()?.open_table(ENTRIES)?;
    let rows = entries.range(&*keys.start..&*keys.end)?.take(limit);
    rows.map(|row| Ok(row.map(|(key, found)| entry(key.value(), found.value()))?)).collect()
}

fn entry(key: &str, (revision, value): (Revision, &[u8])) -> Entry {
    Entry { key: key.to_owned(), value: value.to_vec(), revision }
}

/// The tables within one write transaction.
pub struct Tables<'a> {
    entries: Table<'a, &'static str, Value>,
    leases: Table<'a, &'static str, i64>,
    revision: Table<'a, (), Revision>,
    /// The keys that have been put or deleted.
    pub changed: Vec<String>,
}

impl<'a> Tables<'a> {
    /// Makes those that the file does not have yet.
    pub fn open(txn: &'a WriteTransaction) -> Result<Self> {
        Ok(Self {
            entries: txn.open_table(ENTRIES)?,
            leases: txn.open_table(LEASES)?,
            revision: txn.open_table(REVISION)?,
            changed: Vec::new(),
        })
    }

    pub fn revision_of(&self, key: &str) -> Result<Revision> {
        Ok(self.entries.get(key)?.map_or(ABSENT, |found| found.value().0))
    }

    /// Gives out a revision above all that the file has had, and above `floor`.
    pub fn next_revision(&mut self, floor: Revision) -> Result<Revision> {
        let next = self.revision.get(())?.map_or(ABSENT, |last| last.value()).max(floor) + 1;
        self.revision.insert((), next)?;
        Ok(next)
    }

    pub fn apply(&mut self, op: Op, revision: Revision) -> Result<()> {
        match op {
            Op::Put { key, value, lease } => {
                self.entries.insert(&*key, (revision, &*value))?;
                match lease {
                    Some(lease) => drop(self.leases.insert(&*key, lease.0)?),
                    None => drop(self.leases.remove(&*key)?),
                }
                self.changed.push(key);
            }
            Op::Delete(key) => self.delete(key)?,
            Op::DeletePrefix(prefix) => {
                let keys = below(&prefix);
                let rows = self.entries.range(&*keys.start..&*keys.end)?;
                let keys = rows.map(|row| Ok(row?.0.value().to_owned()));
                for key in keys.collect::<Result<Vec<_>>>()? {
                    self.delete(key)?;
                }
            }
        }
        Ok(())
    }

    /// Every key that is under a lease.
    pub fn leased_keys(&self) -> Result<Vec<(Lease, String)>> {
        let rows = self.leases.range(..)?;
        rows.map(|row| Ok(row.map(|(key, lease)| (Lease(lease.value()), key.value().to_owned()))?))
            .collect()
    }

    /// Deletes each key that is still under the lease given with it.
    pub fn delete_leased(&mut self, keys: Vec<(Lease, String)>) -> Result<()> {
        for (lease, key) in keys {
            if self.leases.get(&*key)?.is_some_and(|found| found.value() == lease.0) {
                self.delete(key)?;
            }
        }
        Ok(())
    }

    fn delete(&mut self, key: String) -> Result<()> {
        self.entries.remove(&*key)?;
        self.leases.remove(&*key)?;
        self.changed.push(key);
        Ok(())
    }
}
