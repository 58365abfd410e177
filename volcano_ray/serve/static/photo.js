// The photo: chosen, dropped or pasted.
const LONGEST_SIDE = 2048, MOST_BYTES = 2 ** 21;

// A large photo is scaled and made a JPEG here, which keeps it quick to send.
async function asDataUrl(file) {
  const bitmap = await createImageBitmap(file).catch(() => {
    throw new Error(`${file.name} is not an image that this browser can read.`);
  });
  const scale = Math.min(1, LONGEST_SIDE / Math.max(bitmap.width, bitmap.height));
  if (scale === 1 && file.size <= MOST_BYTES && /^image\/(jpeg|png|webp)$/.test(file.type)) {
    return new Promise((done) => Object.assign(new FileReader(), { onload: ({ target }) => done(target.result) }).readAsDataURL(file));
  }
  const canvas = el("canvas", { width: Math.round(bitmap.width * scale) || 1, height: Math.round(bitmap.height * scale) || 1 });
  const pen = Object.assign(canvas.getContext("2d"), { fillStyle: "white", imageSmoothingQuality: "high" });
  pen.fillRect(0, 0, canvas.width, canvas.height);
  pen.drawImage(bitmap, 0, 0, canvas.width, canvas.height);
  return canvas.toDataURL("image/jpeg", 0.9);
}

function photoBox(take) {
  const file = el("input", { type: "file", accept: "image/*", ariaLabel: "Choose a photo" });
  const preview = el("span.faint", "Drop a photo here, paste one, or choose a file");
  const box = el("label.card.drop", file, preview);
  const offer = ([chosen]) => chosen && take(chosen);
  file.onchange = () => (offer([...file.files]), (file.value = "")); // so that it can be chosen again
  document.ondragover = (event) => (event.preventDefault(), box.classList.add("over"));
  document.ondragleave = () => box.classList.remove("over");
  document.ondrop = (event) => (event.preventDefault(), document.ondragleave(), offer(event.dataTransfer.files));
  document.onpaste = (event) => offer(event.clipboardData.files);
  return Object.assign(box, { show: (src) => preview.replaceChildren(el("img", { src, alt: "The photo" })) });
}
