//! Adds a volume to the pool.

use farblock_common::mutex::lock;
use farblock_common::nqn::Nqn;
use tracing::{error, info};
use uuid::Uuid;

use super::open_snapshot_image;
use crate::backend::file::BackingFile;
use crate::image::Image;
use crate::manager::Manager;
use crate::manager::error::Error;
use crate::manager::terms::{Content, check_same_terms};
use crate::manager::validate::{self, Listeners};
use crate::manager::volume::Origin;
use crate::name::{Name, SnapshotName};
use crate::pool::{self, Pool, Staged, VolumeRecord, cannot};
use crate::spec::{Nguid, VolumeSpec, is_rbd};

impl Manager {
    /// Adds a volume to the pool, and serves it. Returns false if the pool had it already, on the
    /// same terms.
    pub fn create(&self, spec: &VolumeSpec, content: &Content) -> Result<bool, Error> {
        if let Some(url) = &self.ceph_pool {
            let (spec, content) = (spec.clone(), content.clone());
            return self.on_ceph(url, move |pool| pool.create(spec, &content));
        }
        let (pool, name) = (self.pool()?, spec.name.parse::<Name>()?);
        if is_rbd(&spec.image.path) {
            return Err(Error::OnCeph(spec.name.clone()));
        }
        let _operation = self.operations.lock(name.as_str());
        let existing = lock(&self.catalog).get(name.as_str()).cloned();
        if let Some(existing) = existing.filter(|it| it.origin == Origin::Pool) {
            let record = pool.read_volume(&existing.pool_name()?)?;
            return check_same_terms(&existing, &record, spec, content).map(|()| false);
        }
        let nqn =
            validate::check_volume(spec, Origin::Pool, &Listeners::of(&self.settings.listen))?;
        lock(&self.catalog).reserve(name.as_str(), &nqn)?;
        let built = self.build(pool, name.clone(), nqn.clone(), spec, content);
        let record = built.inspect_err(|_| lock(&self.catalog).release(name.as_str()))?;
        let spec = record.to_spec(pool.volume_directory(&name));
        self.open_reserved(&spec, Origin::Pool, nqn)
            .inspect_err(|_| {
                drop(
                    pool.delete_volume(&name)
                        .inspect_err(|error| error!("{error}")),
                );
            })?;
        info!("{name}: added to the pool");
        Ok(true)
    }

    fn build(
        &self,
        pool: &Pool,
        name: Name,
        nqn: Nqn,
        spec: &VolumeSpec,
        content: &Content,
    ) -> Result<VolumeRecord, Error> {
        let (staged, mut image) = (pool.stage_volume()?, spec.image_to_open());
        match content {
            Content::Kept if pool.owns(&image.path) => return Err(Error::WithinPool(image.path)),
            Content::Kept => {}
            Content::Zeros => (image.path, image.read_only) = (staged.image(), false),
            Content::Clone(source) => {
                let origin = self.find(source.volume.as_str())?.pool_name()?;
                image.block_size = image
                    .block_size
                    .or(Some(pool.read_volume(&origin)?.block_size));
                image.path = staged.image();
                stage_copy(pool, source, &staged)?;
            }
        }
        let is_kept = *content == Content::Kept;
        image.uuid = image.uuid.or((!is_kept).then(Uuid::new_v4));
        // Opening the image creates it, and checks that it suits the settings.
        let _creating = is_kept.then(|| self.creating.read());
        let opened =
            Image::open(&image, &self.image_context(spec)).map_err(|error| match is_kept {
                true => error,
                false => error.kind.of(&pool.image(&name)),
            })?;
        let info = opened.info();
        let mut record = VolumeRecord::new(name, nqn, info.uuid, info.block_size, spec);
        match content {
            Content::Zeros => {}
            Content::Clone(source) => record.source = Some(source.clone()),
            Content::Kept => record.image = Some(image.path),
        }
        // The path may come to name another disk, on which no mount must resume.
        if is_kept && spec.image.uuid.is_none() {
            record.nguid = Nguid::Image;
        }
        let is_unique = lock(&self.catalog).check_uuid(&spec.name, info.uuid);
        (is_unique.and_then(|()| Ok(pool.commit_volume(staged, &record)?))).inspect_err(|_| {
            if is_kept {
                opened.remove_if_new();
            }
        })?;
        Ok(record)
    }
}

/// Gives a staged volume a copy of a snapshot as its image.
pub(super) fn stage_copy(pool: &Pool, source: &SnapshotName, staged: &Staged) -> Result<(), Error> {
    let snapshot = open_snapshot_image(pool, source)?;
    let copied = staged
        .create_image(0o600)
        .and_then(|image| pool::copy(&snapshot, &image));
    Ok(copied.map_err(cannot("copy", &pool.snapshot_image(source)))?)
}
